"""What the package asks of the operating system: atomic files, locks, limits and forks."""
