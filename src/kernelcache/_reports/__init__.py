"""What commands find out: statistics, metrics, the HTML page, and what is inside an entry."""
