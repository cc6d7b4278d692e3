"""What hffsl has understood of a dataset, in one line."""

from collections import Counter, defaultdict

from hffsl.data.annotations.resolve import Layout
from hffsl.utils.text import escape_controls, format_count, format_list


def describe_layout(layout: Layout) -> str:
    """Return the formats, the size of each split, the ignored files and any suspicious classes."""
    images = [image for image in layout.images if image.label and not image.error]
    labels = {image.label for image in images}
    formats = [*([] if "label files" in layout.formats else ["class directories"]), *layout.formats]
    parts = [f"layout: {', '.join(formats)}"]
    counts = Counter(image.split or "train" for image in images if image.role != "val")
    if any(image.split for image in images):
        parts.append(
            ", ".join(f"{counts[x]:,} {x}" for x in ("train", "valid", "test")) + " images"
        )
    if val_count := len(images) - counts.total():
        parts.append(f"{format_count(val_count, 'image')} of val classes")
    parts.append(f"classes: {format_list([*map(repr, sorted(labels))])}")
    if causes := [
        f"{escape_controls(cause)} ({count:,})" for cause, count in layout.ignored.most_common()
    ]:
        parts.append(f"ignored: {format_list(causes)}")
    spellings = defaultdict(list)
    for label in sorted(labels):
        spellings[label.casefold()].append(repr(label))
    if variants := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        parts.append(f"separate classes that differ only in case: {format_list(variants)}")
    ancestors = {label[:i] for label in labels for i, x in enumerate(label) if x == "/"}
    if parents := [*map(repr, sorted(labels & ancestors))]:
        directories = format_count(len(parents), "class")
        parts.append(
            f"{directories} with subdirectories, which are separate: {format_list(parents)}"
        )
    return "; ".join(parts)
