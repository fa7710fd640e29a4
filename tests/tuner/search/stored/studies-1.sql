BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('v3.2.0.a');
CREATE TABLE studies (
	study_id INTEGER NOT NULL, 
	study_name VARCHAR(512) NOT NULL, 
	PRIMARY KEY (study_id)
);
INSERT INTO "studies" VALUES(1,'splash-tune/step/3cc59b1f6475c112');
INSERT INTO "studies" VALUES(2,'splash-tune/forward/aff6570d1c10acb9');
INSERT INTO "studies" VALUES(3,'splash-tune/fused/e67439bc39491af4');
INSERT INTO "studies" VALUES(4,'splash-tune/dkv/a781c517a3d37c1a');
INSERT INTO "studies" VALUES(5,'splash-tune/dq/1b300ad6674f0c64');
CREATE TABLE study_directions (
	study_direction_id INTEGER NOT NULL, 
	direction VARCHAR(8) NOT NULL, 
	study_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	PRIMARY KEY (study_direction_id), 
	UNIQUE (study_id, objective), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_directions" VALUES(1,'MINIMIZE',1,0);
INSERT INTO "study_directions" VALUES(2,'MINIMIZE',2,0);
INSERT INTO "study_directions" VALUES(3,'MINIMIZE',3,0);
INSERT INTO "study_directions" VALUES(4,'MINIMIZE',4,0);
INSERT INTO "study_directions" VALUES(5,'MINIMIZE',5,0);
CREATE TABLE study_system_attributes (
	study_system_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_system_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
CREATE TABLE study_user_attributes (
	study_user_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_user_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
CREATE TABLE trial_heartbeats (
	trial_heartbeat_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	heartbeat DATETIME NOT NULL, 
	PRIMARY KEY (trial_heartbeat_id), 
	UNIQUE (trial_id), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_intermediate_values (
	trial_intermediate_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	step INTEGER NOT NULL, 
	intermediate_value FLOAT, 
	intermediate_value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_intermediate_value_id), 
	UNIQUE (trial_id, step), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_params (
	param_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	param_name VARCHAR(512), 
	param_value FLOAT, 
	distribution_json TEXT, 
	PRIMARY KEY (param_id), 
	UNIQUE (trial_id, param_name), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_params" VALUES(1,3,'block_q',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [1024, 256, 512, 2048]}}');
INSERT INTO "trial_params" VALUES(2,3,'block_kv',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [2048, 512, 1024]}}');
INSERT INTO "trial_params" VALUES(3,3,'block_q_compute',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [128, 256, 512, 1024]}}');
INSERT INTO "trial_params" VALUES(4,3,'block_kv_compute',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [128, 256, 512, 1024]}}');
INSERT INTO "trial_params" VALUES(5,3,'heads_per_step',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [16, 1, 2, 4, 8]}}');
INSERT INTO "trial_params" VALUES(6,4,'block_q_dkv',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [1024, 256, 512, 2048]}}');
INSERT INTO "trial_params" VALUES(7,4,'block_kv_dkv',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [2048, 512, 1024]}}');
INSERT INTO "trial_params" VALUES(8,4,'block_q_dkv_compute',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [128, 256, 512, 1024]}}');
INSERT INTO "trial_params" VALUES(9,4,'block_kv_dkv_compute',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [128, 256, 512, 1024]}}');
INSERT INTO "trial_params" VALUES(10,4,'heads_per_step_bwd',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [8, 1, 2, 4, 16]}}');
INSERT INTO "trial_params" VALUES(11,5,'block_q',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [1024, 256, 512, 2048]}}');
INSERT INTO "trial_params" VALUES(12,5,'block_kv',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [2048, 512, 1024]}}');
INSERT INTO "trial_params" VALUES(13,5,'block_q_compute',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [128, 256, 512, 1024]}}');
INSERT INTO "trial_params" VALUES(14,5,'block_kv_compute',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [128, 256, 512, 1024]}}');
INSERT INTO "trial_params" VALUES(15,5,'heads_per_step',4.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [16, 1, 2, 4, 8]}}');
INSERT INTO "trial_params" VALUES(16,6,'block_q_dkv',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [1024, 256, 512, 2048]}}');
INSERT INTO "trial_params" VALUES(17,6,'block_kv_dkv',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [2048, 512, 1024]}}');
INSERT INTO "trial_params" VALUES(18,6,'block_q_dkv_compute',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [128, 256, 512, 1024]}}');
INSERT INTO "trial_params" VALUES(19,6,'block_kv_dkv_compute',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [128, 256, 512, 1024]}}');
INSERT INTO "trial_params" VALUES(20,6,'heads_per_step_bwd',3.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [8, 1, 2, 4, 16]}}');
INSERT INTO "trial_params" VALUES(21,7,'block_q',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [1024, 256, 512, 2048]}}');
INSERT INTO "trial_params" VALUES(22,7,'block_kv',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [2048, 512, 1024]}}');
INSERT INTO "trial_params" VALUES(23,7,'block_q_compute',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [128, 256, 512, 1024]}}');
INSERT INTO "trial_params" VALUES(24,7,'block_kv_compute',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [128, 256, 512, 1024]}}');
INSERT INTO "trial_params" VALUES(25,7,'heads_per_step',4.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [16, 1, 2, 4, 8]}}');
INSERT INTO "trial_params" VALUES(26,8,'block_q_dkv',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [1024, 256, 512, 2048]}}');
INSERT INTO "trial_params" VALUES(27,8,'block_kv_dkv',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [2048, 512, 1024]}}');
INSERT INTO "trial_params" VALUES(28,8,'block_q_dkv_compute',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [128, 256, 512, 1024]}}');
INSERT INTO "trial_params" VALUES(29,8,'block_kv_dkv_compute',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [128, 256, 512, 1024]}}');
INSERT INTO "trial_params" VALUES(30,8,'heads_per_step_bwd',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [8, 1, 2, 4, 16]}}');
CREATE TABLE trial_system_attributes (
	trial_system_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_system_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_user_attributes (
	trial_user_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_user_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_user_attributes" VALUES(1,1,'block_sizes','{"block_q": 1024, "block_kv": 2048, "block_kv_compute": 128, "block_q_dkv": 1024, "block_kv_dkv": 2048, "block_kv_dkv_compute": 128, "block_q_dq": null, "block_kv_dq": null, "use_fused_bwd_kernel": true, "q_layout": "SEQ_MINOR", "k_layout": "SEQ_MINOR", "v_layout": "SEQ_MINOR", "block_q_compute": 128, "block_q_dkv_compute": 128, "heads_per_step": 16, "heads_per_step_bwd": 8}');
INSERT INTO "trial_user_attributes" VALUES(2,1,'outcome','{"ms": 3.8, "hbm_bytes": 694157312, "temp_hbm_bytes": 0, "compiler_options": {}, "failure": null, "replay_failed": false, "kernel_ms": 0.0, "copies": []}');
INSERT INTO "trial_user_attributes" VALUES(3,2,'block_sizes','{"block_q": 1024, "block_kv": 2048, "block_kv_compute": 128, "block_q_dkv": 1024, "block_kv_dkv": 2048, "block_kv_dkv_compute": 128, "block_q_dq": 1024, "block_kv_dq": 2048, "use_fused_bwd_kernel": false, "q_layout": "SEQ_MINOR", "k_layout": "SEQ_MINOR", "v_layout": "SEQ_MINOR", "block_q_compute": 128, "block_q_dkv_compute": 128, "heads_per_step": 16, "heads_per_step_bwd": 8}');
INSERT INTO "trial_user_attributes" VALUES(4,2,'outcome','{"ms": 5.3, "hbm_bytes": 157286400, "temp_hbm_bytes": 0, "compiler_options": {}, "failure": null, "replay_failed": false, "kernel_ms": 0.0, "copies": []}');
INSERT INTO "trial_user_attributes" VALUES(5,3,'owner','{"host": "host", "pid": 9224, "expires": 1798218918.2424603}');
INSERT INTO "trial_user_attributes" VALUES(6,3,'budget','"inf"');
INSERT INTO "trial_user_attributes" VALUES(7,3,'block_sizes','{"block_q": 1024, "block_kv": 2048, "block_kv_compute": 128, "block_q_dkv": 1024, "block_kv_dkv": 2048, "block_kv_dkv_compute": 128, "block_q_dq": null, "block_kv_dq": null, "use_fused_bwd_kernel": true, "q_layout": "SEQ_MINOR", "k_layout": "SEQ_MINOR", "v_layout": "SEQ_MINOR", "block_q_compute": 128, "block_q_dkv_compute": 128, "heads_per_step": 16, "heads_per_step_bwd": 8}');
INSERT INTO "trial_user_attributes" VALUES(8,3,'outcome','{"ms": 1.2, "hbm_bytes": 104857600, "temp_hbm_bytes": 0, "compiler_options": {}, "failure": null, "replay_failed": false, "kernel_ms": 0.0, "copies": []}');
INSERT INTO "trial_user_attributes" VALUES(9,4,'owner','{"host": "host", "pid": 9224, "expires": 1798218918.670355}');
INSERT INTO "trial_user_attributes" VALUES(10,4,'budget','"inf"');
INSERT INTO "trial_user_attributes" VALUES(11,4,'block_sizes','{"block_q": 1024, "block_kv": 2048, "block_kv_compute": 128, "block_q_dkv": 1024, "block_kv_dkv": 2048, "block_kv_dkv_compute": 128, "block_q_dq": null, "block_kv_dq": null, "use_fused_bwd_kernel": true, "q_layout": "SEQ_MINOR", "k_layout": "SEQ_MINOR", "v_layout": "SEQ_MINOR", "block_q_compute": 128, "block_q_dkv_compute": 128, "heads_per_step": 16, "heads_per_step_bwd": 8}');
INSERT INTO "trial_user_attributes" VALUES(12,4,'outcome','{"ms": 2.4, "hbm_bytes": 641728512, "temp_hbm_bytes": 0, "compiler_options": {}, "failure": null, "replay_failed": false, "kernel_ms": 0.0, "copies": []}');
INSERT INTO "trial_user_attributes" VALUES(13,5,'owner','{"host": "host", "pid": 9224, "expires": 1798218919.0559006}');
INSERT INTO "trial_user_attributes" VALUES(14,5,'budget','"inf"');
INSERT INTO "trial_user_attributes" VALUES(15,5,'block_sizes','{"block_q": 1024, "block_kv": 2048, "block_kv_compute": 256, "block_q_dkv": 1024, "block_kv_dkv": 2048, "block_kv_dkv_compute": 128, "block_q_dq": null, "block_kv_dq": null, "use_fused_bwd_kernel": true, "q_layout": "SEQ_MINOR", "k_layout": "SEQ_MINOR", "v_layout": "SEQ_MINOR", "block_q_compute": 128, "block_q_dkv_compute": 128, "heads_per_step": 8, "heads_per_step_bwd": 8}');
INSERT INTO "trial_user_attributes" VALUES(16,5,'outcome','{"ms": 1.05, "hbm_bytes": 104857600, "temp_hbm_bytes": 0, "compiler_options": {}, "failure": null, "replay_failed": false, "kernel_ms": 0.0, "copies": []}');
INSERT INTO "trial_user_attributes" VALUES(17,6,'owner','{"host": "host", "pid": 9224, "expires": 1798218919.4824011}');
INSERT INTO "trial_user_attributes" VALUES(18,6,'budget','"inf"');
INSERT INTO "trial_user_attributes" VALUES(19,6,'block_sizes','{"block_q": 1024, "block_kv": 2048, "block_kv_compute": 128, "block_q_dkv": 1024, "block_kv_dkv": 2048, "block_kv_dkv_compute": 256, "block_q_dq": null, "block_kv_dq": null, "use_fused_bwd_kernel": true, "q_layout": "SEQ_MINOR", "k_layout": "SEQ_MINOR", "v_layout": "SEQ_MINOR", "block_q_compute": 128, "block_q_dkv_compute": 128, "heads_per_step": 16, "heads_per_step_bwd": 4}');
INSERT INTO "trial_user_attributes" VALUES(20,6,'outcome','{"ms": 2.1, "hbm_bytes": 641728512, "temp_hbm_bytes": 0, "compiler_options": {}, "failure": null, "replay_failed": false, "kernel_ms": 0.0, "copies": []}');
INSERT INTO "trial_user_attributes" VALUES(21,7,'owner','{"host": "host", "pid": 9224, "expires": 1798218919.910434}');
INSERT INTO "trial_user_attributes" VALUES(22,7,'budget','"inf"');
INSERT INTO "trial_user_attributes" VALUES(23,7,'block_sizes','{"block_q": 1024, "block_kv": 2048, "block_kv_compute": 512, "block_q_dkv": 1024, "block_kv_dkv": 2048, "block_kv_dkv_compute": 128, "block_q_dq": null, "block_kv_dq": null, "use_fused_bwd_kernel": true, "q_layout": "SEQ_MINOR", "k_layout": "SEQ_MINOR", "v_layout": "SEQ_MINOR", "block_q_compute": 128, "block_q_dkv_compute": 128, "heads_per_step": 8, "heads_per_step_bwd": 8}');
INSERT INTO "trial_user_attributes" VALUES(24,7,'outcome','{"ms": 1.0, "hbm_bytes": 104857600, "temp_hbm_bytes": 0, "compiler_options": {}, "failure": null, "replay_failed": false, "kernel_ms": 0.0, "copies": []}');
INSERT INTO "trial_user_attributes" VALUES(25,8,'owner','{"host": "host", "pid": 9224, "expires": 1798218920.3344862}');
INSERT INTO "trial_user_attributes" VALUES(26,8,'budget','"inf"');
INSERT INTO "trial_user_attributes" VALUES(27,8,'block_sizes','{"block_q": 1024, "block_kv": 2048, "block_kv_compute": 128, "block_q_dkv": 1024, "block_kv_dkv": 2048, "block_kv_dkv_compute": 256, "block_q_dq": null, "block_kv_dq": null, "use_fused_bwd_kernel": true, "q_layout": "SEQ_MINOR", "k_layout": "SEQ_MINOR", "v_layout": "SEQ_MINOR", "block_q_compute": 128, "block_q_dkv_compute": 128, "heads_per_step": 16, "heads_per_step_bwd": 2}');
INSERT INTO "trial_user_attributes" VALUES(28,8,'outcome','{"ms": 2.1, "hbm_bytes": 641728512, "temp_hbm_bytes": 0, "compiler_options": {}, "failure": null, "replay_failed": false, "kernel_ms": 0.0, "copies": []}');
INSERT INTO "trial_user_attributes" VALUES(29,9,'block_sizes','{"block_q": 1024, "block_kv": 2048, "block_kv_compute": 512, "block_q_dkv": 1024, "block_kv_dkv": 2048, "block_kv_dkv_compute": 128, "block_q_dq": 1024, "block_kv_dq": 2048, "use_fused_bwd_kernel": false, "q_layout": "SEQ_MINOR", "k_layout": "SEQ_MINOR", "v_layout": "SEQ_MINOR", "block_q_compute": 128, "block_q_dkv_compute": 128, "heads_per_step": 8, "heads_per_step_bwd": 8}');
INSERT INTO "trial_user_attributes" VALUES(30,9,'outcome','{"ms": 5.1000000000000005, "hbm_bytes": 157286400, "temp_hbm_bytes": 0, "compiler_options": {}, "failure": null, "replay_failed": false, "kernel_ms": 0.0, "copies": []}');
INSERT INTO "trial_user_attributes" VALUES(31,10,'block_sizes','{"block_q": 1024, "block_kv": 2048, "block_kv_compute": 512, "block_q_dkv": 1024, "block_kv_dkv": 2048, "block_kv_dkv_compute": 256, "block_q_dq": null, "block_kv_dq": null, "use_fused_bwd_kernel": true, "q_layout": "SEQ_MINOR", "k_layout": "SEQ_MINOR", "v_layout": "SEQ_MINOR", "block_q_compute": 128, "block_q_dkv_compute": 128, "heads_per_step": 8, "heads_per_step_bwd": 4}');
INSERT INTO "trial_user_attributes" VALUES(32,10,'outcome','{"ms": 3.3000000000000003, "hbm_bytes": 694157312, "temp_hbm_bytes": 0, "compiler_options": {}, "failure": null, "replay_failed": false, "kernel_ms": 0.0, "copies": []}');
CREATE TABLE trial_values (
	trial_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	value FLOAT, 
	value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_value_id), 
	UNIQUE (trial_id, objective), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_values" VALUES(1,1,0,3.8,'FINITE');
INSERT INTO "trial_values" VALUES(2,2,0,5.3,'FINITE');
INSERT INTO "trial_values" VALUES(3,3,0,1.2,'FINITE');
INSERT INTO "trial_values" VALUES(4,4,0,2.4,'FINITE');
INSERT INTO "trial_values" VALUES(5,5,0,1.05,'FINITE');
INSERT INTO "trial_values" VALUES(6,6,0,2.1,'FINITE');
INSERT INTO "trial_values" VALUES(7,7,0,1.0,'FINITE');
INSERT INTO "trial_values" VALUES(8,8,0,2.1,'FINITE');
INSERT INTO "trial_values" VALUES(9,9,0,5.1000000000000005329e+00,'FINITE');
INSERT INTO "trial_values" VALUES(10,10,0,3.30000000000000026645e+00,'FINITE');
CREATE TABLE trials (
	trial_id INTEGER NOT NULL, 
	number INTEGER, 
	study_id INTEGER, 
	state VARCHAR(8) NOT NULL, 
	datetime_start DATETIME, 
	datetime_complete DATETIME, 
	PRIMARY KEY (trial_id), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "trials" VALUES(1,0,1,'COMPLETE','2026-12-25 17:12:16.269164','2026-12-25 17:12:16.392988');
INSERT INTO "trials" VALUES(2,1,1,'COMPLETE','2026-12-25 17:12:16.455625','2026-12-25 17:12:16.548666');
INSERT INTO "trials" VALUES(3,0,2,'COMPLETE','2026-12-25 17:12:18.048081','2026-12-25 17:12:18.392348');
INSERT INTO "trials" VALUES(4,0,3,'COMPLETE','2026-12-25 17:12:18.489745','2026-12-25 17:12:18.829192');
INSERT INTO "trials" VALUES(5,1,2,'COMPLETE','2026-12-25 17:12:18.907468','2026-12-25 17:12:19.231583');
INSERT INTO "trials" VALUES(6,1,3,'COMPLETE','2026-12-25 17:12:19.312363','2026-12-25 17:12:19.645845');
INSERT INTO "trials" VALUES(7,2,2,'COMPLETE','2026-12-25 17:12:19.736812','2026-12-25 17:12:20.086779');
INSERT INTO "trials" VALUES(8,2,3,'COMPLETE','2026-12-25 17:12:20.157579','2026-12-25 17:12:20.498407');
INSERT INTO "trials" VALUES(9,2,1,'COMPLETE','2026-12-25 17:12:20.702548','2026-12-25 17:12:20.795912');
INSERT INTO "trials" VALUES(10,3,1,'COMPLETE','2026-12-25 17:12:20.840081','2026-12-25 17:12:20.927018');
CREATE TABLE version_info (
	version_info_id INTEGER NOT NULL, 
	schema_version INTEGER, 
	library_version VARCHAR(256), 
	PRIMARY KEY (version_info_id), 
	CHECK (version_info_id=1)
);
INSERT INTO "version_info" VALUES(1,12,'5.1.0');
CREATE UNIQUE INDEX ix_studies_study_name ON studies (study_name);
CREATE INDEX ix_trials_study_id ON trials (study_id);
COMMIT;
