# For a goal with a floor on recall, and an OMMA with `recent_rows`. Every replica gives the same figures.
groups:
  - name: keras_eum
    rules:
      - alert: RecallIsBelowItsFloor
        expr: max(keras_eum_recent_recall_holds) == 0
        for: 30m
        annotations:
          summary: The latest labelled rows miss the floor on recall, by more than chance.
      - alert: ScoresHaveMoved
        expr: max(keras_eum_scores_moved) == 1
        for: 1h
        annotations:
          summary: The mean score is far from that of the warm start. Check the features.
      - alert: LabelsHaveStopped
        expr: delta((max(keras_eum_rows) - max(keras_eum_awaiting_labels))[1d:5m]) == 0
        for: 1h
        annotations:
          summary: No label has come for a day.
