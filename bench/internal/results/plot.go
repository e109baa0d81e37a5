package results

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/ringlane/ringlane/internal/units"
)

// chart is laid out in pixels, ready for the template. Its values lie on a logarithmic axis,
// since links differ by orders of magnitude.
type chart struct {
	Title               string
	X, Y, Width, Height float64
	XTicks, YTicks      []tick
	Series              []series
}

type tick struct {
	At    float64
	Label string
}

type series struct {
	Link, Colour string
	Dashed       bool
	LegendY      float64
	Points       []point
}

type point struct {
	X, Y, Low, High float64 // Low and High span the samples
	Tip             string
}

// The plot area within a chart.
const (
	chartWidth, chartHeight                  = 560, 320
	plotLeft, plotRight, plotTop, plotBottom = 76, 462, 40, 286
)

// The Okabe-Ito colours, which stay distinct under colour blindness.
var palette = []string{"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8a8a8a", "#7b52ab"}

// column is one position on a chart's horizontal axis.
type column struct {
	label  string
	of     Case
	metric *metric
}

// charts plots each test against size if it was swept, or else against connections. A latency
// with no sweep is plotted by percentile.
func (run *Run) charts() []chart {
	var cases []Case
	for _, r := range run.Results {
		if !slices.Contains(cases, r.Case) {
			cases = append(cases, r.Case)
		}
	}
	var charts []chart
	add := func(title string, columns []column) {
		if c, ok := run.chart(title, columns); ok {
			charts = append(charts, c)
		}
	}
	for len(cases) > 0 {
		group, title, label := sweep(cases)
		cases = slices.DeleteFunc(cases, func(c Case) bool { return slices.Contains(group, c) })
		swept := []*metric{&p50, &p99, &throughput, &rate, &memory, &idleCPU}
		if c := group[0]; len(group) == 1 {
			add(title+": round trip", []column{{"p50", c, &p50}, {"p99", c, &p99}, {"p99.9", c, &p999}})
			swept = []*metric{&rate, &memory, &idleCPU}
			if c.Size >= 4096 {
				swept[0] = &throughput
			}
		}
		for _, m := range swept {
			var columns []column
			for _, c := range group {
				columns = append(columns, column{label(c), c, m})
			}
			add(title+": "+m.heading, columns)
		}
	}
	return charts
}

// sweep returns the cases that differ from the first only in size, or failing that in connections.
func sweep(cases []Case) (group []Case, title string, label func(Case) string) {
	first := cases[0]
	group = slices.DeleteFunc(slices.Clone(cases), func(c Case) bool { c.Size = first.Size; return c != first })
	if len(group) > 1 {
		slices.SortFunc(group, func(a, b Case) int { return a.Size - b.Size })
		return group, first.title(""), func(c Case) string { return units.Size(c.Size) }
	}
	group = slices.DeleteFunc(slices.Clone(cases), func(c Case) bool { c.Conns = first.Conns; return c != first })
	if len(group) == 1 {
		return group, first.String(), func(Case) string { return "" }
	}
	slices.SortFunc(group, func(a, b Case) int { return a.Conns - b.Conns })
	first.Conns = 1
	return group, first.String(), func(c Case) string { return fmt.Sprintf("×%d", c.Conns) }
}

func (run *Run) links() (links []string) {
	for _, r := range run.Results {
		if !slices.Contains(links, r.Link) {
			links = append(links, r.Link)
		}
	}
	return links
}

func (run *Run) chart(title string, columns []column) (chart, bool) {
	c := chart{Title: Printable(title), Width: chartWidth, Height: chartHeight}
	x := func(i float64) float64 { return plotLeft + (plotRight-plotLeft)*(i+0.5)/float64(len(columns)) }
	low, high := math.Inf(1), 0.0
	for n, link := range run.links() {
		s := series{Link: Printable(link), Colour: palette[n%len(palette)], Dashed: strings.HasPrefix(link, "net-")}
		for i, col := range columns {
			r := run.find(col.of, link)
			if r == nil {
				continue
			}
			values := r.values(col.metric)
			if mid := median(values); mid > 0 {
				p := point{X: x(float64(i)), Y: mid, Low: slices.Min(values), High: slices.Max(values), Tip: col.metric.format(mid)}
				if p.Low == 0 {
					p.Low = mid
				}
				low, high = min(low, p.Low), max(high, p.High)
				s.Points = append(s.Points, p)
			}
		}
		if s.Points != nil {
			s.LegendY = plotTop + 8 + 20*float64(len(c.Series))
			c.Series = append(c.Series, s)
		}
	}
	if c.Series == nil {
		return c, false
	}

	bottom, top := math.Floor(math.Log10(low)), math.Floor(math.Log10(high))+1
	y := func(v float64) float64 { return plotBottom - (plotBottom-plotTop)*(math.Log10(v)-bottom)/(top-bottom) }
	for power := bottom; power <= top; power++ {
		c.YTicks = append(c.YTicks, tick{y(math.Pow(10, power)), columns[0].metric.format(math.Pow(10, power))})
	}
	for i := 0; i < len(columns); i += (len(columns) + 6) / 7 {
		c.XTicks = append(c.XTicks, tick{x(float64(i)), columns[i].label})
	}
	for n, s := range c.Series {
		for i := range s.Points {
			p := &s.Points[i]
			p.Y, p.Low, p.High = y(p.Y), y(p.Low), y(p.High)
			if len(columns) == 1 { // side by side, each with its figure
				p.X = x((float64(n)+0.5)/float64(len(c.Series)) - 0.5)
				c.XTicks = append(c.XTicks, tick{p.X, p.Tip})
			}
		}
	}
	return c, true
}
