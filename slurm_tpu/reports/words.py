"""Figures as people read them."""


def duration(seconds: float) -> str:
    """In its two largest units: 4.2s, 3m05s, 2h00m, 9d03h."""
    if seconds < 9.95:
        return f"{max(seconds, 0):.1f}s"
    minutes, secs = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{secs:02}s" if minutes else f"{secs}s"


def dollars(amount: float | None) -> str:
    return "?" if amount is None else f"${amount:,.2f}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
