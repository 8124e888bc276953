"""What a result's folder holds besides its graphs: one file for each kind of folder."""
