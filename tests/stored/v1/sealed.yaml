# quantcli-seal-1:4784dd2100e56dfa8998c0e8fb8ed08f
effort: fast
