import numpy as np

from pyrl.sim.video_frames import ObservationView, with_caption

SCENE = np.full((64, 80, 3), 7, np.uint8)


def test_a_cloud_is_drawn_upright_in_the_bases_frame_at_a_steady_scale():
    upside_down = np.diag([1.0, -1, -1, 1])[None]
    obs = {"xyz": np.array([[0, 0, -1.0], [0, 0, 0]]), "rgb": np.eye(3, dtype=np.uint8)[:2] * 255}
    view = ObservationView(["xyz", "rgb"])

    def rows(scale):
        frame = view.beside(SCENE, obs | {"xyz": obs["xyz"] * scale, "to_frames": upside_down})
        assert frame.shape == (64, 144, 3) and (frame[:, :80] == 7).all()
        return [np.argwhere((frame == colour).all(2))[:, 0].mean() for colour in obs["rgb"]]

    (red, green), (lower_red, same_green) = rows(1), rows(0.5)
    assert red < lower_red < green == same_green


def test_only_the_images_that_the_policy_reads_are_shown():
    rgb = np.repeat(np.arange(6, dtype=np.uint8), 32 * 32).reshape(6, 32, 32)
    obs = {"rgb": rgb, "depth": np.full((2, 32, 32), 0.5, np.float16), "state": np.zeros(3)}
    frame = ObservationView(list(obs)).beside(SCENE, obs)
    assert frame[[0, 0, -1], [80, -1, -1]].tolist() == [[0, 1, 2], [3, 4, 5], [127] * 3]
    assert ObservationView(["state"]).beside(SCENE, obs) is SCENE


def test_the_caption_follows_the_episode():
    frames = [with_caption(SCENE, rewards, [False]) for rewards in ([1.0], [2.0], [1.0, 1.0])]
    assert len({frame.tobytes() for frame in frames}) == 3 and (frames[0][:64] == SCENE).all()
