// Grafana's published types, for JSON: an enum is written as its value.

import type { Dashboard, FieldConfigSource, GraphFieldConfig, Panel, RowPanel } from "@grafana/schema";
import type * as BarGauge from "@grafana/schema/dist/esm/raw/composable/bargauge/panelcfg/x/BarGaugePanelCfg_types.gen";
import type * as Stat from "@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen";
import type * as TimeSeries from "@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";

type Json<T> = T extends string ? `${T}` : T extends object ? { [Key in keyof T]: Json<T[Key]> } : T;

// Grafana fills in the options that a panel leaves out.
type PanelOf<Type, Options, Custom> = Omit<Panel, "type" | "options" | "fieldConfig"> & {
  type: Type;
  options: Partial<Options>;
  fieldConfig: Omit<FieldConfigSource, "defaults"> & {
    defaults: Omit<FieldConfigSource["defaults"], "custom"> & { custom?: Custom };
  };
};

export type Checked = Json<
  Omit<Dashboard, "panels"> & {
    panels: Array<
      | RowPanel
      | PanelOf<"stat", Stat.Options, never>
      | PanelOf<"bargauge", BarGauge.Options, never>
      | PanelOf<"timeseries", TimeSeries.Options, GraphFieldConfig>
    >;
  }
>;
