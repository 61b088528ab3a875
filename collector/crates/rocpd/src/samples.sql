CREATE VIEW pc_samples AS
SELECT
  S.id, S.guid, S.nid, P.pid, S.agent_id, S.timestamp, S.dispatch_id,
  json_extract(E.extdata, '$.replay_pass') AS replay_pass,
  K.display_name AS kernel_name, E.stack_id, S.code_object_id, S.code_object_offset, D.instruction,
  D.comment AS source_line, S.exec_mask, S.wave_issued, S.inst_type, S.stall_reason, S.wave_count
FROM rocpd_gpu_pc_sample S
JOIN rocpd_info_process P ON P.id = S.pid AND P.guid = S.guid
JOIN rocpd_event E ON E.id = S.event_id AND E.guid = S.guid
LEFT JOIN rocpd_info_kernel_symbol K ON K.id = json_extract(E.extdata, '$.kernel_id') AND K.guid = S.guid
LEFT JOIN rocpd_disassembly_data D
  ON D.code_object_id = S.code_object_id AND D.code_object_offset = S.code_object_offset AND D.guid = S.guid;
