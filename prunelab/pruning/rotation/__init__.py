"""Changes of basis that fold into the weights and leave the outputs as they are."""
