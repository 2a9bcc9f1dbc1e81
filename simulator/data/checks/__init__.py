"""Looking for data that would flatter or spoil a score. Nothing here changes the data."""
