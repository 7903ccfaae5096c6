"""What is made of any `Replay`: mixtures, views, hindsight and epochs."""
