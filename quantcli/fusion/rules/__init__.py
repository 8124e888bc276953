"""The rules, in the order in which they are tried. Their names are listed in `config.fusion`."""

from quantcli.config.fusion import Fusion
from quantcli.fusion.rule import Rule, Stage
from quantcli.fusion.rules import (
    activations,
    affine,
    attention,
    constants,
    linear,
    loops,
    norms,
    padding,
    repeats,
    runtime,
    sequence,
    tidy,
)

RULES: tuple[Rule, ...] = (
    *tidy.RULES,
    *loops.RULES,
    *constants.RULES,
    *repeats.RULES,
    *activations.RULES,
    *norms.RULES,
    *sequence.RULES,
    *padding.RULES,
    *linear.RULES,
    *affine.RULES,
    *runtime.RULES,
    *attention.RULES,
)


def selected(settings: Fusion) -> list[Rule]:
    """The rules that `settings` switch on. Naming one of the runtime's own is asking for it."""
    if settings.rules is None:
        chosen = [r for r in RULES if settings.runtime_operators or r.stage != Stage.RUNTIME]
    else:
        chosen = [
            rule
            for rule in RULES
            if rule.name in settings.rules
            or (settings.runtime_operators and rule.stage == Stage.RUNTIME)
        ]
    return [rule for rule in chosen if rule.name not in settings.disable]
