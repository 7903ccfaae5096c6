"""What is made of any `Replay`: mixtures, hindsight and epochs."""
