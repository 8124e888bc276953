"""`python -m quantcli`."""

from quantcli.cli.main import main

if __name__ == "__main__":
    main(prog_name="quantcli")
