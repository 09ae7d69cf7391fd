-- The private tables of the current format. Everything here is SQL that DuckDB 1.1 can run.
-- Per-sample tables have no keys, which would make them ten times larger: the writer keeps them unique.

CREATE SCHEMA _store;

CREATE TABLE _store.meta (format INTEGER NOT NULL);

CREATE TABLE _store.runs_data (
    run_id INTEGER NOT NULL, run VARCHAR NOT NULL, method VARCHAR NOT NULL,
    class_names VARCHAR[] NOT NULL, config VARCHAR NOT NULL, scoring VARCHAR NOT NULL,
    experiment VARCHAR, arm VARCHAR, created_at TIMESTAMP NOT NULL
);

CREATE TABLE _store.members_data (
    run_id INTEGER NOT NULL, member INTEGER NOT NULL, arch VARCHAR, digest VARCHAR, weights VARCHAR,
    network VARCHAR NOT NULL, parameters BIGINT, seed BIGINT, chain INTEGER, epoch INTEGER,
    undef_bias DOUBLE, annotators INTEGER, seconds_per_image DOUBLE
);

CREATE TABLE _store.epochs_data (
    run_id INTEGER NOT NULL, chain INTEGER NOT NULL, epoch INTEGER NOT NULL, loss DOUBLE NOT NULL,
    accuracy DOUBLE NOT NULL, learning_rate DOUBLE NOT NULL, seconds DOUBLE NOT NULL, undef_bias DOUBLE,
    validation_accuracy DOUBLE
);

CREATE TABLE _store.score_info_data (
    run_id INTEGER NOT NULL, score VARCHAR NOT NULL, label VARCHAR NOT NULL, left_out VARCHAR,
    level VARCHAR, member_score VARCHAR, version INTEGER
);

CREATE TABLE _store.datasets_data (
    dataset_id INTEGER NOT NULL, run_id INTEGER NOT NULL, dataset VARCHAR NOT NULL,
    role VARCHAR NOT NULL, samples INTEGER NOT NULL, members INTEGER NOT NULL, source VARCHAR NOT NULL,
    fingerprint VARCHAR NOT NULL, recipe VARCHAR NOT NULL, ood_group VARCHAR, folder VARCHAR,
    subsets VARCHAR, groups_stated BOOLEAN, independent BOOLEAN, overlap_checked BOOLEAN,
    hides_originals BOOLEAN
);

CREATE TABLE _store.samples_data (
    dataset_id INTEGER NOT NULL, sample INTEGER NOT NULL, source VARCHAR NOT NULL, label INTEGER,
    digest UBIGINT, width INTEGER, height INTEGER
);

-- Only the samples that share a group, have a group's name, or are left out have a row.
CREATE TABLE _store.sampling_data (
    dataset_id INTEGER NOT NULL, sample INTEGER NOT NULL, group_id INTEGER NOT NULL,
    group_name VARCHAR, left_out VARCHAR
);
-- What a run learned from: training and fit data, outliers, and the sets that tuned it. See SeenSet.
CREATE TABLE _store.seen_sets_data (
    run_id INTEGER NOT NULL, title VARCHAR NOT NULL, role VARCHAR NOT NULL,
    fingerprint VARCHAR NOT NULL, used_for VARCHAR NOT NULL, source VARCHAR, checked BOOLEAN NOT NULL,
    hides_originals BOOLEAN NOT NULL
);
CREATE TABLE _store.seen_images_data (
    run_id INTEGER NOT NULL, role VARCHAR NOT NULL, fingerprint VARCHAR NOT NULL,
    sample INTEGER NOT NULL, source VARCHAR, digest UBIGINT NOT NULL, group_name VARCHAR
);
CREATE TABLE _store.skipped_data (dataset_id INTEGER NOT NULL, source VARCHAR NOT NULL, reason VARCHAR NOT NULL);

CREATE TABLE _store.metadata_data (
    dataset_id INTEGER NOT NULL, key VARCHAR NOT NULL, sample INTEGER NOT NULL,
    value VARCHAR NOT NULL
);

CREATE TABLE _store.map_data (
    dataset_id INTEGER NOT NULL, sample INTEGER NOT NULL, x FLOAT NOT NULL, y FLOAT NOT NULL
);

CREATE TABLE _store.predictions_data (
    dataset_id INTEGER NOT NULL, member INTEGER, sample INTEGER NOT NULL, prediction INTEGER NOT NULL,
    confidence FLOAT
);

CREATE TABLE _store.scores_data (
    dataset_id INTEGER NOT NULL, score VARCHAR NOT NULL, member INTEGER, sample INTEGER NOT NULL,
    value DOUBLE NOT NULL
);

-- Which score and member pairs each dataset has, so that listing them scans no samples.
CREATE TABLE _store.series_data (
    dataset_id INTEGER NOT NULL, position INTEGER NOT NULL, score VARCHAR NOT NULL, member INTEGER
);

CREATE TABLE _store.classification_data (
    dataset_id INTEGER NOT NULL, member INTEGER, samples INTEGER NOT NULL, error DOUBLE NOT NULL,
    top5_error DOUBLE, nll DOUBLE, brier DOUBLE, ece DOUBLE
);

CREATE TABLE _store.selective_data (
    dataset_id INTEGER NOT NULL, score VARCHAR NOT NULL, member INTEGER, aurc DOUBLE NOT NULL,
    error_auroc DOUBLE
);

CREATE TABLE _store.metrics_data (
    dataset_id INTEGER NOT NULL, score VARCHAR NOT NULL, member INTEGER, auroc DOUBLE NOT NULL,
    auroc_low DOUBLE NOT NULL, auroc_high DOUBLE NOT NULL, fpr95_id_pos DOUBLE NOT NULL,
    fpr95_ood_pos DOUBLE NOT NULL, aupr_in DOUBLE NOT NULL, aupr_out DOUBLE NOT NULL
);

CREATE TABLE _store.ablation_data (
    dataset_id INTEGER NOT NULL, score VARCHAR NOT NULL, members INTEGER[] NOT NULL, auroc DOUBLE NOT NULL,
    fpr95_id_pos DOUBLE NOT NULL, fpr95_ood_pos DOUBLE NOT NULL, aupr_in DOUBLE NOT NULL,
    aupr_out DOUBLE NOT NULL
);

CREATE TABLE _store.thresholds_data (
    dataset_id INTEGER NOT NULL, score VARCHAR NOT NULL, member INTEGER, members INTEGER[],
    threshold DOUBLE NOT NULL, rank INTEGER NOT NULL, samples INTEGER NOT NULL,
    false_alarm DOUBLE NOT NULL, confidence DOUBLE NOT NULL, split_seed BIGINT,
    created_at TIMESTAMP NOT NULL, limits VARCHAR[]
);

CREATE TABLE _store.class_thresholds_data (
    dataset_id INTEGER NOT NULL, score VARCHAR NOT NULL, member INTEGER, members INTEGER[],
    class INTEGER NOT NULL, threshold DOUBLE NOT NULL, rank INTEGER, samples INTEGER NOT NULL
);

CREATE VIEW _store.named AS
SELECT d.dataset_id, r.run, d.dataset FROM _store.datasets_data d JOIN _store.runs_data r USING (run_id);
