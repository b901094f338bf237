"""The pages of the manual that the cases hold against the brokers."""

from harness.builds import SOURCE

PAGES = "\n".join((SOURCE / "docs" / page).read_text() for page in ("compatibility.md", "kafka.md"))


def table(first_heading):
    """The cells of each row."""
    rows = PAGES.split(f"\n| {first_heading} |")[1].split("\n\n")[0].splitlines()[2:]
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]


def part(title):
    """The rows under a title in the table of clients, tools and requests."""
    parts = {}
    for row in table("Client, tool or request"):
        if row[0].startswith("**"):
            rows = parts[row[0].strip("*")] = []
        else:
            rows.append(row)
    return parts[title]
