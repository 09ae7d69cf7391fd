-- The public views and macros, in SQL that DuckDB 1.1 can run. Every migration makes them anew.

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
SELECT run, chain, epoch, loss, accuracy, learning_rate, seconds, undef_bias, validation_accuracy
FROM _store.epochs_data JOIN _store.runs_data USING (run_id);

CREATE VIEW datasets AS
SELECT run, dataset, role, samples, ood_group, members, source
FROM _store.datasets_data JOIN _store.runs_data USING (run_id);

CREATE VIEW corruptions AS
SELECT run, dataset, split_part(source, ':', 2) AS corruption, TRY_CAST(split_part(source, ':', 3) AS INTEGER) AS severity
FROM _store.datasets_data JOIN _store.runs_data USING (run_id) WHERE role = 'shift' AND starts_with(source, 'corrupt:');

CREATE VIEW samples AS
SELECT run, dataset, sample, source, label, width, height, digest, coalesce(group_id, sample) AS group_id,
       group_name, left_out
FROM _store.samples_data JOIN _store.named USING (dataset_id) LEFT JOIN _store.sampling_data USING (dataset_id, sample);

CREATE VIEW images AS
SELECT run, dataset AS image_set, role, sample, s.source, digest, coalesce(group_id, sample) AS group_id, group_name,
       left_out
FROM _store.samples_data s JOIN _store.datasets_data USING (dataset_id) JOIN _store.runs_data USING (run_id)
LEFT JOIN _store.sampling_data USING (dataset_id, sample)
UNION ALL
SELECT run, title, role, sample, i.source, digest, NULL, group_name, NULL
FROM _store.seen_images_data i JOIN _store.seen_sets_data USING (run_id, role, fingerprint) JOIN _store.runs_data USING (run_id);

CREATE VIEW counted_scores AS
SELECT run, dataset, sample, member, score, value FROM _store.scores_data JOIN _store.named USING (dataset_id)
ANTI JOIN (FROM _store.sampling_data WHERE left_out IS NOT NULL) USING (dataset_id, sample);

CREATE VIEW metadata AS
SELECT run, dataset, sample, key, value FROM _store.metadata_data JOIN _store.named USING (dataset_id);

CREATE VIEW feature_map AS
SELECT run, dataset, sample, x, y FROM _store.map_data JOIN _store.named USING (dataset_id);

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

CREATE VIEW selective AS
SELECT run, dataset, score, member, aurc, error_auroc FROM _store.selective_data JOIN _store.named USING (dataset_id);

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

CREATE VIEW class_thresholds AS
SELECT run, score, member, class, threshold, class_names[class + 1] AS class_name, t.members, rank, t.samples
FROM _store.class_thresholds_data t JOIN _store.datasets_data USING (dataset_id) JOIN _store.runs_data USING (run_id);

CREATE VIEW score_info AS
SELECT run, score, label, level, member_score, version, left_out
FROM _store.score_info_data JOIN _store.runs_data USING (run_id);

-- Subqueries, since DuckDB 1.4.0 and 1.4.1 cannot run a stored macro that has a WITH, nor 1.4.0 one
-- that has a window inside nullif.
CREATE MACRO roc_points(of_run, of_dataset, of_score, of_member := NULL) AS TABLE
SELECT threshold, id_above / nullif(id_all, 0) AS id_flagged, ood_above / nullif(ood_all, 0) AS ood_flagged
FROM (
    SELECT threshold,
           sum(ids) OVER (ORDER BY threshold DESC) AS id_above, sum(ids) OVER () AS id_all,
           sum(oods) OVER (ORDER BY threshold DESC) AS ood_above, sum(oods) OVER () AS ood_all
    FROM (
        SELECT value AS threshold, count(*) FILTER (dataset = 'id') AS ids,
               count(*) FILTER (dataset <> 'id') AS oods
        FROM counted_scores
        WHERE run = of_run AND dataset IN ('id', of_dataset) AND score = of_score
          AND member IS NOT DISTINCT FROM of_member
        GROUP BY value
    )
) ORDER BY threshold DESC;

CREATE MACRO threshold_counts(of_run, of_score, at_value, of_member := NULL) AS TABLE
SELECT s.dataset, d.role, count(*) AS samples, count(*) FILTER (s.value >= at_value) AS flagged,
       count(*) FILTER (s.value >= at_value) / count(*) AS flagged_rate
FROM counted_scores s JOIN datasets d ON d.run = s.run AND d.dataset = s.dataset
WHERE s.run = of_run AND s.score = of_score AND s.member IS NOT DISTINCT FROM of_member
GROUP BY s.dataset, d.role ORDER BY s.dataset;
