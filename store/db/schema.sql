-- Format 1. Everything here is SQL that DuckDB 1.0 can run.
-- Tables in _store are private; the views and macros in main are the public interface.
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
    accuracy DOUBLE NOT NULL, learning_rate DOUBLE NOT NULL, seconds DOUBLE NOT NULL, undef_bias DOUBLE
);

CREATE TABLE _store.score_info_data (
    run_id INTEGER NOT NULL, score VARCHAR NOT NULL, label VARCHAR NOT NULL, left_out VARCHAR
);

CREATE TABLE _store.datasets_data (
    dataset_id INTEGER NOT NULL, run_id INTEGER NOT NULL, dataset VARCHAR NOT NULL,
    role VARCHAR NOT NULL, samples INTEGER NOT NULL, members INTEGER NOT NULL, source VARCHAR NOT NULL,
    fingerprint VARCHAR NOT NULL, recipe VARCHAR NOT NULL, ood_group VARCHAR, folder VARCHAR,
    subsets VARCHAR
);

CREATE TABLE _store.samples_data (
    dataset_id INTEGER NOT NULL, sample INTEGER NOT NULL, source VARCHAR NOT NULL, label INTEGER,
    digest UBIGINT, width INTEGER, height INTEGER
);

CREATE TABLE _store.skipped_data (dataset_id INTEGER NOT NULL, source VARCHAR NOT NULL, reason VARCHAR NOT NULL);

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
    created_at TIMESTAMP NOT NULL
);

CREATE VIEW _store.named AS
SELECT d.dataset_id, r.run, d.dataset FROM _store.datasets_data d JOIN _store.runs_data r USING (run_id);

CREATE VIEW runs AS
SELECT run, method, (SELECT count(*) FROM _store.members_data m WHERE m.run_id = r.run_id)::INTEGER AS members,
       len(class_names)::INTEGER AS classes, config::JSON AS config, created_at, class_names,
       scoring::JSON AS scoring, experiment, arm
FROM _store.runs_data r;

CREATE VIEW members AS
SELECT run, member, arch, parameters, seed, chain, epoch, undef_bias, seconds_per_image, weights,
       network::JSON AS network
FROM _store.members_data JOIN _store.runs_data USING (run_id);

CREATE VIEW training AS
SELECT run, chain, epoch, loss, accuracy, learning_rate, seconds, undef_bias
FROM _store.epochs_data JOIN _store.runs_data USING (run_id);

CREATE VIEW datasets AS
SELECT run, dataset, role, samples, ood_group, members, source
FROM _store.datasets_data JOIN _store.runs_data USING (run_id);

CREATE VIEW samples AS
SELECT run, dataset, sample, source, label, width, height, digest
FROM _store.samples_data JOIN _store.named USING (dataset_id);

CREATE VIEW skipped AS
SELECT run, dataset, source, reason FROM _store.skipped_data JOIN _store.named USING (dataset_id);

CREATE VIEW predictions AS
SELECT run, dataset, sample, member, prediction, confidence
FROM _store.predictions_data JOIN _store.named USING (dataset_id);

CREATE VIEW scores AS
SELECT run, dataset, sample, member, score, value FROM _store.scores_data JOIN _store.named USING (dataset_id);

CREATE VIEW classification AS
SELECT run, dataset, member, samples, error, top5_error, nll, brier, ece
FROM _store.classification_data JOIN _store.named USING (dataset_id);

CREATE VIEW metrics AS
SELECT run, dataset, score, member, auroc, auroc_low, auroc_high, fpr95_id_pos, fpr95_ood_pos, aupr_in, aupr_out
FROM _store.metrics_data JOIN _store.named USING (dataset_id);

CREATE VIEW ablation AS
SELECT run, dataset, score, len(members)::INTEGER AS size, members, auroc, fpr95_id_pos, fpr95_ood_pos,
       aupr_in, aupr_out
FROM _store.ablation_data JOIN _store.named USING (dataset_id);

CREATE VIEW thresholds AS
SELECT run, dataset, score, member, members, threshold, rank, samples, false_alarm, confidence, split_seed,
       created_at
FROM _store.thresholds_data JOIN _store.named USING (dataset_id);

CREATE MACRO roc_points(of_run, of_dataset, of_score, of_member := NULL) AS TABLE
WITH steps AS (
    SELECT value AS threshold, count(*) FILTER (dataset = 'id') AS inliers,
           count(*) FILTER (dataset <> 'id') AS outliers
    FROM scores
    WHERE run = of_run AND dataset IN ('id', of_dataset) AND score = of_score
      AND member IS NOT DISTINCT FROM of_member
    GROUP BY value
)
SELECT threshold,
       sum(inliers) OVER (ORDER BY threshold DESC) / nullif(sum(inliers) OVER (), 0) AS id_flagged,
       sum(outliers) OVER (ORDER BY threshold DESC) / nullif(sum(outliers) OVER (), 0) AS ood_flagged
FROM steps ORDER BY threshold DESC;

CREATE MACRO threshold_counts(of_run, of_score, at_value, of_member := NULL) AS TABLE
SELECT s.dataset, d.role, count(*) AS samples, count(*) FILTER (s.value >= at_value) AS flagged,
       count(*) FILTER (s.value >= at_value) / count(*) AS flagged_rate
FROM scores s JOIN datasets d ON d.run = s.run AND d.dataset = s.dataset
WHERE s.run = of_run AND s.score = of_score AND s.member IS NOT DISTINCT FROM of_member
GROUP BY s.dataset, d.role ORDER BY s.dataset;
