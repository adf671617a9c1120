"""The format of saved fits, as in docs/saving.md. Each `*_entry` makes a part of the file, and `*_from` reads it.

Every later release must read what is written here. Give a new key a default on reading, and never change an old one.
"""
