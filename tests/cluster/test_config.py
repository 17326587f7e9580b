import pytest

from baton.cluster.config import load_settings
from baton.protocol.errors import UserError


def load(*assignments, config=None, env=None, **flags):
    return load_settings(config, env or {}, flags, assignments)


def test_each_source_outranks_the_one_before(tmp_path):
    config = tmp_path / "baton.yaml"
    config.write_text("prefill: 2\ndecode: 2\nhttp_port: 2\nkv:\n  blocks: 2\n  block_size: 2\n")
    env = {"BATON_DECODE": "3", "BATON_HTTP_PORT": "3", "BATON_KV__BLOCKS": "3"}
    got = load("kv.blocks=5", "http_port=5", config=config, env=env, http_port=4, prefill=None)
    assert (got.prefill, got.decode, got.http_port) == (2, 3, 5)
    assert (got.kv.block_size, got.kv.blocks) == (2, 5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    config = tmp_path / "baton.yaml"
    text = "\r\nmodel: café\r\n\r\nlease.ttl_s: 2\r\nkv:\r\nspeculation:\r\n  method: off\r\n"
    config.write_bytes(text.encode(encoding))
    assert load(config=config) == load("model=café", "lease.ttl_s=2")


def test_values_are_read_by_their_settings_type():
    got = load(
        "model=007",
        "node.revision=a=b: c",
        "placement.share_gpu=false",
        "placement.decode_resources={h200: 1}",
        "kv.blocks=null",
    )
    assert (got.model, got.node.revision, got.placement.share_gpu) == ("007", "a=b: c", False)
    assert (got.placement.decode_resources, got.kv.blocks) == ({"h200": 1}, None)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("kv.blok_size=16", "Unknown setting 'kv.blok_size' in --set. Did you mean kv.block_size?"),
        ("ttl_s=2", "Did you mean lease.ttl_s?"),
        ("kv.blocks", "--set takes KEY=VALUE"),
        ("kv.block_size=24", "kv.block_size='24': must be a power of two"),
        ("lease.ttl_s=nan", "lease.ttl_s='nan'"),
        ("decode=0", "decode='0'"),
        ("routing.disaggregate=never", "'auto' or 'always'"),
        ("speculation.method=draft", "needs speculation.draft_model"),
    ],
)
def test_a_bad_setting_is_named(assignment, message):
    with pytest.raises(UserError) as raised:
        load(assignment)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kv:\n  blokcs: 4\n", "Did you mean kv.blocks"),
        ("kv: [", "not valid YAML"),
        ("- 1", "settings by name"),
        ("redis_url: [hush]", r"^Bad setting redis_url: (?!.*hush)"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    if text:
        (tmp_path / "baton.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load(config=tmp_path / "baton.yaml")


def test_a_misspelt_variable_is_caught_but_other_programs_variables_are_not():
    with pytest.raises(UserError, match="Did you mean BATON_KV__BLOCK_SIZE"):
        load(env={"BATON_KV_BLOCK_SIZE": "16"})
    others = ["API_KEY", "ADMIN_KEY", "ADDRESS", "PORT", "SERVICE_HOST", "REDIS_PORT"]
    assert load(env={f"BATON_{name}": "x" for name in others}) == load()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kv: {blocks: 4}\nkv: {block_size: 4}", "kv is given again on line 2"),
        ("node: {revision: 2027-13-45}", "not valid YAML"),
        ("node: {revision: 12}", "put it in quotes"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, text, message):
    (config := tmp_path / "baton.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load(config=config)
