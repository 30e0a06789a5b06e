"""What every stage stands on: storage, model files, the cluster and the console."""
