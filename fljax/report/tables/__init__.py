"""The tables of a report: statistics as text, with captions, in Markdown and LaTeX."""
