"""A command's flags under headings, so that a long list can be skimmed."""

import click

# By the names of the parameters. Any other comes first, under click's own heading.
_GROUPS = {
    "Precision (by default, quantcli chooses)": (
        *("bits", "activation_bits", "weight_only", "dynamic", "float16"),
        *("threshold", "observer", "effort"),
    ),
    "Gates (a result that fails one exits 1)": (
        *("min_agreement", "min_sqnr", "max_size", "max_latency", "baseline"),
        *("tune", "keep_failed"),
    ),
    "Reading the model and the data": ("graphs", "shapes", "task", "tokenizer"),
    "Reports": ("reports", "show_samples", "quiet", "verbose"),
    "Running": ("threads", "seed", "cache", "provider", "provider_options", "provider_library"),
}


class GroupedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (x for x in self.get_params(ctx) if isinstance(x, click.Option))
        flags = {x.name: line for x in options if (line := x.get_help_record(ctx))}
        grouped = {name for names in _GROUPS.values() for name in names}
        first = tuple(name for name in flags if name not in grouped)
        for title, names in {"Options": first, **_GROUPS}.items():
            if lines := [flags[name] for name in names if name in flags]:
                with formatter.section(title):
                    formatter.write_dl(lines)
