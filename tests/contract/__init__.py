"""What every driver owes: the ten rules of the contract, for every family of mixer."""
