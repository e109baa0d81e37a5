package results

import (
	_ "embed"
	"fmt"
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

// WriteSVG writes the report's plots as one image, two abreast.
func (run *Run) WriteSVG(w io.Writer) error {
	const gap = 8
	charts := run.charts()
	if _, err := fmt.Fprintf(w, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d">`,
		2*chartWidth+gap, (len(charts)+1)/2*(chartHeight+gap)); err != nil {
		return err
	}
	for i, c := range charts {
		c.X, c.Y = float64(i%2*(chartWidth+gap)), float64(i/2*(chartHeight+gap))
		if err := report.ExecuteTemplate(w, "chart", c); err != nil {
			return err
		}
	}
	_, err := io.WriteString(w, "</svg>\n")
	return err
}
