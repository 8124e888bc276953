"""The `gates` section."""

from quantcli.config.base import Section


class Gates(Section):
    """Conditions that a result must meet to be written."""

    min_sqnr_db: float | None = None
    min_top1_agreement: float | None = None
    max_size_ratio: float | None = None
