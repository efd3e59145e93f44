from benchmarks.compiled_steps import parse_collectives

HLO = """
  %a = bf16[4,100]{1,0} all-reduce(%x), channel_id=1, replica_groups={{0,1},{2,3}}, to_apply=%add
  %b = f32[4,100]{1,0} all-gather(%a), channel_id=2, replica_groups=mesh['batch'=4] {'batch'}, dimensions={0}
  %c = (f32[], pred[12]{0}) all-reduce(%y, %z), channel_id=3, replica_groups={{0,1,2,3}}, to_apply=%add
  %d = s32[10]{0} collective-permute(%w), channel_id=4, source_target_pairs={{0,1},{1,0}}
  %e = f32[4,100]{1,0} add(%all-gather.1, %b)
"""


def test_parse_collectives_counts_ring_algorithm_bytes():
    sent_bytes = [collective.get_sent_bytes() for collective in parse_collectives(HLO, device_count=4)]
    assert sent_bytes == [2 * 800 / 2, 1600 * 3 / 4, 2 * 16 * 3 / 4, 40]
