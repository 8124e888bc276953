"""What runs inside the user's program.

That has its own Python, which may be as old as 3.8 and need not have quantcli. So this package
imports only the standard library, numpy and itself, by relative names.
"""

# The variable that holds the settings as JSON. Child processes inherit it.
SETTINGS = "QUANTCLI_PROGRAM"

# Empty files in the shared folder, by which quantcli learns how far the program got.
PYTHON_STARTED, RUNTIME_IMPORTED = "python-started", "runtime-imported"
# A process that has a fault renames the first to the second, which works on a full disk too.
NO_FAULT, FAULT = "no-fault", "fault "

# A model's copy, the graph there, and the list of the locations of its external data.
FILES, GRAPH, LOCATIONS = "files", "graph", "locations.json"
