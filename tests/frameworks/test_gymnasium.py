import gymnasium
from gymnasium import spaces

from support.nests import described


def test_observations_and_their_info_come_back_in_their_space(session):
    box = spaces.Box(0, 1, (2,))
    space = spaces.Dict(
        arm=spaces.Tuple((box, box, spaces.Discrete(3))), task=spaces.Text(5), pad=spaces.MultiBinary(2)
    )
    space.seed(0)
    staging = session.staging_map(python_types=True)
    for item in (
        (space.sample(), {}),
        gymnasium.make("Blackjack-v1").reset(seed=0),
        gymnasium.make("FrozenLake-v1").reset(seed=0),
    ):
        assert described(staging.pop(staging.put(None, item))[1]) == described(item)
