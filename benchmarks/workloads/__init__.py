"""The inputs and set-ups that asv, the races and the tests share."""
