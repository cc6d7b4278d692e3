"""Feature hallucination (Hariharan and Girshick, 2017)."""
