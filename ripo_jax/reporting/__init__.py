"""What people look at: the HTML report, and tables and plots for a paper."""
