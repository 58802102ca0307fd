"""Keeps a campaign within its GPU-hours: by the predictions first, then by what was spent."""

from collections.abc import Iterable

from toolkit.campaign.ledger import Ledger


def admit(ledger: Ledger, names: Iterable[str], committed: float) -> None:
    """Set aside those of these runs that do not fit in the budget, taking them in order."""
    if (budget := ledger.max_gpu_hours) is None:
        return
    for name in names:
        needed = ledger.rows[name].predicted_gpu_hours or 0
        if committed + needed <= budget:
            committed += needed
        else:
            reason = f"It would take the campaign over max_gpu_hours={budget:g}."
            ledger.change(name, state="over_budget", reason=reason)


def admit_planned(ledger: Ledger) -> None:
    planned = [name for name, row in ledger.rows.items() if row.state == "planned"]
    admit(ledger, planned, sum(row.committed_gpu_hours for row in ledger.known.values()))


def admit_at_start(ledger: Ledger, name: str) -> bool:
    """Earlier runs may have cost more than was predicted. Those still queued have cost nothing."""
    committed = sum(
        row.committed_gpu_hours if row.state == "running" and other != name else row.gpu_hours
        for other, row in ledger.known.items()
    )
    admit(ledger, [name], committed)
    return ledger.rows[name].state != "over_budget"
