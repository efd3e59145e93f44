import multiprocessing
import os

import numpy as np
import pytest

import yolo_jax as yj


@pytest.mark.filterwarnings("ignore:.*fork")
def test_predict_in_forked_process_recommends_spawn(model_file):
    detector = yj.load(model_file)
    parent_connection, child_connection = multiprocessing.Pipe()

    def run_worker():
        try:
            yj.predict(detector, np.zeros((8, 8, 3), np.uint8))
        except yj.UserError as error:
            child_connection.send(str(error))
        os._exit(0)

    worker = multiprocessing.get_context("fork").Process(target=run_worker, daemon=True)
    worker.start()
    try:
        assert parent_connection.poll(60)
        assert "spawn" in parent_connection.recv()
    finally:
        worker.kill()
