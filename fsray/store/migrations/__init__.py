"""Brings what an earlier release stored into today's format. No other code knows an old one."""
