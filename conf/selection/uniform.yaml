# Every client that is online is as likely to be drawn as any other
name: uniform
