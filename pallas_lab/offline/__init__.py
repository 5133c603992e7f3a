"""Compile for an absent device with its real compiler, and read its machine code."""
