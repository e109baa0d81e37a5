package results

import (
	_ "embed"
	"html/template"
	"io"
	"strconv"
)

//go:embed report.html
var reportSource string

var report = template.Must(template.New("report").Funcs(template.FuncMap{
	"px": func(v float64) string { return strconv.FormatFloat(v, 'f', 1, 64) },
}).Parse(reportSource))

// WriteHTML writes a report with plots, as one file that loads nothing and runs no script.
func (run *Run) WriteHTML(w io.Writer) error {
	t := run.table()
	return report.Execute(w, struct {
		*Run
		Heading   []string
		Rows      table
		Footnotes []string
		Charts    []chart
	}{run, t[0], t[1:], run.footnotes(), run.charts()})
}
