"""What a package tells an app team about a program."""
