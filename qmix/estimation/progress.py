"""A progress bar that appears only when a fit takes long."""

from tqdm import tqdm


class Progress:
    """Counts passes over the data. By default it shows on a terminal, after two seconds."""

    def __init__(self, show: bool | None, trace: list[float], label: str = "log-likelihood"):
        self.trace, self.label = trace, label
        self.bar = tqdm(
            total=1.0,
            disable=None if show is None else not show,
            delay=0 if show else 2,
            leave=False,
            miniters=0,
            bar_format="{desc} {bar} {elapsed}",
            desc="fitting",
        )
        self.passes = 0

    def __call__(self, share: float) -> None:
        """Reports how much of the current pass is done."""
        if not self.bar.disable:
            latest = f", {self.label} {self.trace[-1]:.2f}" if self.trace else ""
            self.bar.set_description_str(f"pass {self.passes + 1}{latest}", refresh=False)
            self.bar.update(share - self.bar.n)
        self.passes += share == 1

    def close(self) -> None:
        self.bar.close()
