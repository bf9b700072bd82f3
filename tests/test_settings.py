import pytest

from vllm_tofu.settings import Config, SettingError


def resolve(config, model="base", **asked):
    extra_args = {f"tofu_{key}": value for key, value in asked.items()} | {"other": 1}
    return Config.parse(config).for_request(model, extra_args).chosen()


def test_a_rule_replaces_the_one_below_it_and_the_rest_is_inherited():
    config = {"keep": 0.5, "scope": "request", "presets": {"canary": {"budget": 9}}}
    assert resolve(config) == {"keep": 0.5, "scope": "request"}
    assert resolve(config, "canary") == {"budget": 9, "scope": "request"}
    assert resolve(config, "canary", tau="auto") == {"tau": "auto", "scope": "request"}
    assert resolve(config, "canary", scope="image") == {"budget": 9, "scope": "image"}


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("tau", "0.9", 0.9),
        ("tau", " 0.9 ", 0.9),
        ("tau", 1, 1.0),
        ("tau", False, "off"),
        ("keep", ".4", 0.4),
        ("budget", "300", 300),
        ("budget", 300.0, 300),
        ("skip", "false", False),
        ("skip", 1, True),
    ],
)
def test_values_as_people_type_them(key, typed, value):
    for settings in (resolve({key: typed}), resolve({}, **{key: typed})):
        assert settings == {key: value}
        assert type(settings[key]) is type(value)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("tau", v) for v in (0, -1, 1.01, "nan", float("nan"), "inf", True, "0,9", [0.9], "")],
        *[("keep", v) for v in (0, 40, "40%", "auto", True)],
        *[("budget", v) for v in (0, 1.5, "many", 10**30, True)],
        ("scope", "all"),
        ("skip", "perhaps"),
        ("positions", "open"),
    ],
)
def test_a_bad_value_names_its_field(key, value):
    with pytest.raises(SettingError, match=f"^tofu_{key} must be"):
        resolve({}, **{key: value})
    with pytest.raises(SettingError, match=f"^tofu-config.presets.canary.{key} must be"):
        Config.parse({"presets": {"canary": {key: value}}})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"tau": 0.9, "keep": 0.5}, "tofu-config.tau cannot be set together with tofu-config.keep"),
        ({"cache": 1}, "tofu-config.cache is no setting"),
        ({"allow": ["min_keep"]}, "tofu-config.allow must be"),
        ({"presets": {"a": {"cache_gb": 1}}}, "tofu-config.presets.a.cache_gb is no setting"),
        ({"presets": {"a": 0.9}}, "tofu-config.presets.a must be a table"),
        (True, "tofu-config must be a table"),
    ],
)
def test_a_bad_config_names_the_cause(config, message):
    with pytest.raises(SettingError, match=message):
        Config.parse(config)


def test_allow_limits_requests_and_not_presets():
    config = {"allow": "keep, scope", "presets": {"canary": {"tau": 0.9}}}
    assert resolve(config, "canary") == {"tau": 0.9}
    assert resolve(config, keep=0.5) == {"keep": 0.5}
    with pytest.raises(SettingError, match="tofu_tau is not allowed here; allowed: tofu_keep"):
        resolve(config, tau="off")
