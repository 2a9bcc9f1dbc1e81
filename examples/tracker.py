"""A callback that logs to a tracker, for which a file stands in here."""


class Tracker:
    def on_start(self, config, run_dir):
        self.file = (run_dir / "tracked.txt").open("a")  # wandb.init(config=config)

    def on_round(self, metrics):
        print(metrics["round"], metrics["train/loss"], file=self.file)  # wandb.log(metrics, step=metrics["round"])

    def on_end(self, summary):
        self.file.close()  # wandb.finish()
