"""What people look at: TensorBoard, the HTML report, and tables and plots for a paper."""
