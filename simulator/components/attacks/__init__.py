"""What a fixed share of the clients does to harm the model. They are the same in every round."""
