"""The report's tables and figures. Each is a function of the record.

One that has nothing to show of a study yields nothing. A chart is saved as figures/NAME.pdf and
.png, and a table as tables/NAME.md, .csv and .tex.
"""
