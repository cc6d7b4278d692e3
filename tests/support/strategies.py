"""Hypothesis strategies."""

from hypothesis import strategies as st

# Includes blank names and names that are not NFC-normalized.
RAW_CLASS_NAMES = st.one_of(
    st.sampled_from(["007", "NA", "=1+1", "\u00e9", "e\u0301", "a/b"]), st.text(max_size=6)
)
