"""Finding data that would flatter or spoil a score, and mending it where only one answer is right."""
