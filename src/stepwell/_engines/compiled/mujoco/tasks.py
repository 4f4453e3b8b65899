"""Gymnasium's eleven MuJoCo tasks, as kernels. `params` are the arguments of its classes.

Derived fields, such as `xpos`, are as a step left them: one substep behind `qpos`. Gymnasium reads
them so too. Loops stand in for NumPy's slices and sums, which take Numba seconds to compile.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"

from math import cos, hypot, inf, sin, sqrt

import numpy as np

TOP_SPEED = 10.0  # Some tasks clip the velocities that they observe.


def clip(value, low, high):
    """NaN stays NaN, as in NumPy."""
    return low if value < low else high if value > high else value


def inside(value, bounds):
    return bounds[0] < value < bounds[1]


def all_inside(values, start, low, high):
    for index in range(start, len(values)):  # noqa: SIM110
        if not low < values[index] < high:
            return False
    return True


def is_finite(data):
    return all_inside(data.qpos, 0, -inf, inf) and all_inside(data.qvel, 0, -inf, inf)


def put(target, at, values, start, low, high):
    """Write `values` from `start` on, clipped, to `target` from `at` on. Return where they end."""
    for index in range(start, values.size):
        target[at + index - start] = clip(values.flat[index], low, high)
    return at + values.size - start


def squares(values, low, high):
    total = 0.0
    for value in values.flat:
        total += clip(value, low, high) ** 2
    return total


def action_cost(action, weight):
    """Sum the squares in eight lanes as NumPy does, since in float32 the order shows."""
    whole = len(action) - len(action) % 8
    total = half = pair = np.float32(0)
    for lane in range(8):
        part = np.float32(0)
        for index in range(lane, whole, 8):
            part += action[index] * action[index]
        pair += part
        if lane % 2 == 1:
            half, pair = half + pair, np.float32(0)
        if lane % 4 == 3:
            total, half = total + half, np.float32(0)
    for index in range(whole, len(action)):
        total += action[index] * action[index]
    return np.float32(weight) * total


def add_noise(values, scale, rng):
    for index in range(len(values)):
        values[index] += rng.uniform(-scale, scale)


def start_uniformly(state, params, rng):
    add_noise(state.data.qpos, params.reset_noise_scale, rng)
    add_noise(state.data.qvel, params.reset_noise_scale, rng)
    state.forward()


def start_with_normal_velocities(state, params, rng):
    add_noise(state.data.qpos, params.reset_noise_scale, rng)
    for index in range(len(state.data.qvel)):
        state.data.qvel[index] = params.reset_noise_scale * rng.standard_normal()
    state.forward()


def act(state, action, params):
    """Return the seconds that pass."""
    for index in range(len(action)):
        state.data.ctrl[index] = action[index]
    state.step(params.frame_skip)
    return state.model.opt.timestep * params.frame_skip


# Runners are paid for speed along x, and charged for their controls.


def observe_runner(data, obs, params, plane_axes, top_speed):
    hidden = plane_axes * params.exclude_current_positions_from_observation
    at = put(obs, 0, data.qpos, hidden, -inf, inf)
    return put(obs, at, data.qvel, 0, -top_speed, top_speed)


def report_place(data, info):
    info.x_position, info.y_position = data.qpos[0], data.qpos[1]
    info.distance_from_origin = hypot(data.qpos[0], data.qpos[1])


def pay_runner(x_velocity, control_cost, params, info):
    info.x_velocity = x_velocity
    info.reward_forward = params.forward_reward_weight * x_velocity
    info.reward_ctrl = -control_cost
    return info.reward_forward + info.reward_ctrl


def pay_health(reward, healthy, params, info):
    info.reward_survive = healthy * params.healthy_reward
    return reward + info.reward_survive, params.terminate_when_unhealthy and not healthy


def run_along_x(state, action, params, info):
    before = state.data.qpos[0]
    seconds = act(state, action, params)
    cost = action_cost(action, params.ctrl_cost_weight)
    return pay_runner((state.data.qpos[0] - before) / seconds, cost, params, info)


def observe_cheetah(state, obs, params, info):
    observe_runner(state.data, obs, params, 1, inf)
    info.x_position = state.data.qpos[0]


def reset_cheetah(state, obs, params, rng, info):
    start_with_normal_velocities(state, params, rng)
    observe_cheetah(state, obs, params, info)


def step_cheetah(state, action, obs, params, rng, info):
    reward = run_along_x(state, action, params, info)
    observe_cheetah(state, obs, params, info)
    return reward, False


def reset_swimmer(state, obs, params, rng, info):
    start_uniformly(state, params, rng)
    observe_runner(state.data, obs, params, 2, inf)
    report_place(state.data, info)


def step_swimmer(state, action, obs, params, rng, info):
    y = state.data.qpos[1]
    reward = run_along_x(state, action, params, info)
    info.y_velocity = (state.data.qpos[1] - y) / (state.model.opt.timestep * params.frame_skip)
    observe_runner(state.data, obs, params, 2, inf)
    report_place(state.data, info)
    return reward, False


def observe_walker(state, obs, params, info):
    observe_runner(state.data, obs, params, 1, TOP_SPEED)
    info.x_position = state.data.qpos[0]
    info.z_distance_from_origin = state.data.qpos[1] - state.model.qpos0[1]


def stands(data, params):
    height, angle = data.qpos[1], data.qpos[2]
    return inside(height, params.healthy_z_range) and inside(angle, params.healthy_angle_range)


def reset_walker(state, obs, params, rng, info):
    start_uniformly(state, params, rng)
    observe_walker(state, obs, params, info)


def step_walker(state, action, obs, params, rng, info):
    reward = run_along_x(state, action, params, info)
    observe_walker(state, obs, params, info)
    return pay_health(reward, stands(state.data, params), params, info)


def step_hopper(state, action, obs, params, rng, info):
    reward = run_along_x(state, action, params, info)
    observe_walker(state, obs, params, info)
    data, (low, high) = state.data, params.healthy_state_range
    is_bounded = all_inside(data.qpos, 2, low, high) and all_inside(data.qvel, 0, low, high)
    return pay_health(reward, stands(data, params) and is_bounded, params, info)


def observe_ant(state, obs, params, info):
    at = observe_runner(state.data, obs, params, 2, inf)
    if params.include_cfrc_ext_in_observation:
        low, high = params.contact_force_range
        put(obs, at, state.data.cfrc_ext, 6, low, high)
    report_place(state.data, info)


def reset_ant(state, obs, params, rng, info):
    start_with_normal_velocities(state, params, rng)
    observe_ant(state, obs, params, info)


def step_ant(state, action, obs, params, rng, info):
    data, body = state.data, params.main_body
    x, y = data.xpos[body, 0], data.xpos[body, 1]
    seconds = act(state, action, params)
    state.rne_post_constraint()
    observe_ant(state, obs, params, info)
    info.y_velocity = (data.xpos[body, 1] - y) / seconds
    cost = action_cost(action, params.ctrl_cost_weight)
    reward = pay_runner((data.xpos[body, 0] - x) / seconds, cost, params, info)
    low, high = params.contact_force_range
    info.reward_contact = -params.contact_cost_weight * squares(data.cfrc_ext, low, high)
    is_level = params.healthy_z_range[0] <= data.qpos[2] <= params.healthy_z_range[1]
    return pay_health(reward + info.reward_contact, is_level and is_finite(data), params, info)


# The humanoids


def observe_human(state, obs, params, info):
    # The world is body 0, and the free joint has six velocities that no motor drives.
    data = state.data
    at = observe_runner(data, obs, params, 2, inf)
    if params.include_cinert_in_observation:
        at = put(obs, at, data.cinert, 10, -inf, inf)
    if params.include_cvel_in_observation:
        at = put(obs, at, data.cvel, 6, -inf, inf)
    if params.include_qfrc_actuator_in_observation:
        at = put(obs, at, data.qfrc_actuator, 6, -inf, inf)
    if params.include_cfrc_ext_in_observation:
        put(obs, at, data.cfrc_ext, 6, -inf, inf)
    info.tendon_length, info.tendon_velocity = data.ten_length, data.ten_velocity


def centre_of_mass(state):
    x = y = total = 0.0
    for body in range(state.model.nbody):
        mass, place = state.model.body_mass[body], state.data.xipos
        x, y, total = x + mass * place[body, 0], y + mass * place[body, 1], total + mass
    return x / total, y / total


def impact_cost(data, weight, bounds):
    return clip(weight * squares(data.cfrc_ext, -inf, inf), bounds[0], bounds[1])


def reset_humanoid(state, obs, params, rng, info):
    start_uniformly(state, params, rng)
    observe_human(state, obs, params, info)
    report_place(state.data, info)


def step_humanoid(state, action, obs, params, rng, info):
    data, before = state.data, centre_of_mass(state)
    seconds = act(state, action, params)
    state.rne_post_constraint()
    observe_human(state, obs, params, info)
    report_place(data, info)
    after = centre_of_mass(state)
    info.y_velocity = (after[1] - before[1]) / seconds
    cost = params.ctrl_cost_weight * squares(data.ctrl, -inf, inf)
    reward = pay_runner((after[0] - before[0]) / seconds, cost, params, info)
    info.reward_contact = -impact_cost(data, params.contact_cost_weight, params.contact_cost_range)
    is_healthy = inside(data.qpos[2], params.healthy_z_range)
    return pay_health(reward + info.reward_contact, is_healthy, params, info)


def observe_standup(state, obs, params, info):
    observe_human(state, obs, params, info)
    info.x_position, info.y_position = state.data.qpos[0], state.data.qpos[1]
    info.z_distance_from_origin = state.data.qpos[2] - state.model.qpos0[2]


def reset_standup(state, obs, params, rng, info):
    start_uniformly(state, params, rng)
    observe_standup(state, obs, params, info)


def step_standup(state, action, obs, params, rng, info):
    data = state.data
    act(state, action, params)
    state.rne_post_constraint()
    observe_standup(state, obs, params, info)
    info.reward_linup = data.qpos[2] / state.model.opt.timestep
    info.reward_quadctrl = -params.ctrl_cost_weight * squares(data.ctrl, -inf, inf)
    info.reward_impact = -impact_cost(data, params.impact_cost_weight, params.impact_cost_range)
    return 1 + info.reward_linup + info.reward_quadctrl + info.reward_impact, False


# Poles on a cart


def observe_pendulum(data, obs):
    put(obs, put(obs, 0, data.qpos, 0, -inf, inf), data.qvel, 0, -inf, inf)


def reset_pendulum(state, obs, params, rng, info):
    start_uniformly(state, params, rng)
    observe_pendulum(state.data, obs)


def step_pendulum(state, action, obs, params, rng, info):
    act(state, action, params)
    observe_pendulum(state.data, obs)
    info.reward_survive = is_upright = is_finite(state.data) and abs(state.data.qpos[1]) <= 0.2
    return info.reward_survive, not is_upright


def observe_double_pendulum(data, obs):
    obs[0], hinges = data.qpos[0], len(data.qpos) - 1
    for hinge in range(1, hinges + 1):
        obs[hinge], obs[hinges + hinge] = sin(data.qpos[hinge]), cos(data.qpos[hinge])
    at = put(obs, 2 * hinges + 1, data.qvel, 0, -TOP_SPEED, TOP_SPEED)
    obs[at] = clip(data.qfrc_constraint[0], -10.0, 10.0)


def reset_double_pendulum(state, obs, params, rng, info):
    start_with_normal_velocities(state, params, rng)
    observe_double_pendulum(state.data, obs)


def step_double_pendulum(state, action, obs, params, rng, info):
    data = state.data
    act(state, action, params)
    observe_double_pendulum(data, obs)
    tip_x, tip_height = data.site_xpos[0, 0], data.site_xpos[0, 2]
    has_fallen = tip_height <= 1
    info.reward_survive = 0.0 if has_fallen else params.healthy_reward
    info.distance_penalty = -0.01 * tip_x**2 - (tip_height - 2) ** 2
    info.velocity_penalty = -1e-3 * data.qvel[1] ** 2 - 5e-3 * data.qvel[2] ** 2
    return info.reward_survive + info.distance_penalty + info.velocity_penalty, has_fallen


# Arms are charged for their controls, and for distances between bodies.


def distance(data, one, other):
    total = 0.0
    for axis in range(3):
        total += (data.xpos[one, axis] - data.xpos[other, axis]) ** 2
    return sqrt(total)


def start_arm(state, at_rest, rng):
    qvel = state.data.qvel
    add_noise(qvel, 0.005, rng)
    for index in range(len(qvel) - at_rest, len(qvel)):
        qvel[index] = 0
    state.forward()


def pay_arm(gap, action, params, info):
    info.reward_dist = -params.reward_dist_weight * gap
    info.reward_ctrl = -action_cost(action, params.reward_control_weight)
    return info.reward_dist + info.reward_ctrl


def observe_reacher(data, obs, params):
    at = put(obs, 4, data.qpos, 2, -inf, inf)
    for axis in range(2):
        obs[axis], obs[2 + axis] = cos(data.qpos[axis]), sin(data.qpos[axis])
        obs[at + axis] = data.qvel[axis]
        obs[at + 2 + axis] = data.xpos[params.fingertip, axis] - data.xpos[params.target, axis]


def reset_reacher(state, obs, params, rng, info):
    qpos = state.data.qpos
    add_noise(qpos, 0.1, rng)
    qpos[-1] = inf
    while hypot(qpos[-2], qpos[-1]) >= 0.2:  # The target, somewhere within reach.
        qpos[-2], qpos[-1] = rng.uniform(-0.2, 0.2), rng.uniform(-0.2, 0.2)
    start_arm(state, 2, rng)
    observe_reacher(state.data, obs, params)


def step_reacher(state, action, obs, params, rng, info):
    act(state, action, params)
    observe_reacher(state.data, obs, params)
    gap = distance(state.data, params.fingertip, params.target)
    return pay_arm(gap, action, params, info), False


def observe_pusher(data, obs, params):
    for joint in range(7):
        obs[joint], obs[7 + joint] = data.qpos[joint], data.qvel[joint]
    for axis in range(3):
        obs[14 + axis] = data.xpos[params.tips_arm, axis]
        obs[17 + axis] = data.xpos[params.object, axis]
        obs[20 + axis] = data.xpos[params.goal, axis]


def reset_pusher(state, obs, params, rng, info):
    qpos = state.data.qpos
    qpos[-4] = qpos[-3] = qpos[-2] = qpos[-1] = 0
    while hypot(qpos[-4], qpos[-3]) <= 0.17:  # The object, not too near the goal.
        qpos[-4], qpos[-3] = rng.uniform(-0.3, 0.0), rng.uniform(-0.2, 0.2)
    start_arm(state, 4, rng)
    observe_pusher(state.data, obs, params)


def step_pusher(state, action, obs, params, rng, info):
    data = state.data
    act(state, action, params)
    observe_pusher(data, obs, params)
    info.reward_near = -params.reward_near_weight * distance(data, params.object, params.tips_arm)
    reward = pay_arm(distance(data, params.object, params.goal), action, params, info)
    return reward + info.reward_near, False
