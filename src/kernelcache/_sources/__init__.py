"""What a call depends on, found before it runs. It may be too careful, and never too bold."""
