"""How a decoder does token by token, and something that each model wrote."""

from quantcli.evaluate.record import GenerationRecord
from quantcli.reports.blocks import Block, Cell, Facts, counted
from quantcli.reports.views.summary import latency_cell


def facts(record: GenerationRecord) -> list[tuple[str, str | Cell]]:
    timed = {"Prefill": record.prefill, "Decode": record.decode}
    rows: list[tuple[str, str | Cell]] = [(k, latency_cell(x)) for k, x in timed.items() if x]
    if record.kl_cached is not None:
        text = f"KL {record.kl_cached:.3g}, {record.agreement_cached:.1%} same top token"
        if before := record.perplexity_cached_before:
            text += f", perplexity {before:.4g} -> {record.perplexity_cached_after:.4g}"
        rows.append(("Own cache", f"{text}, over {counted(record.cached_tokens, 'token')}"))
    return rows


def blocks(record: GenerationRecord) -> list[Block]:
    texts = {"Given": record.prompt, "Original": record.text_before, "Result": record.text_after}
    if not any(texts.values()):  # without --show-samples
        return []
    return [Facts([(label, " ".join(text.split())) for label, text in texts.items()])]
