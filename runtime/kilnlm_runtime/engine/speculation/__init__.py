"""Lossless speculation: guess a job's next tokens, and check the guess in one step of several rows.

Each row's token is chosen as it would be alone, with its own draw, and counts only while the guess before it
was right. So a draft changes how many steps an answer takes, and never which answer it is.
"""
