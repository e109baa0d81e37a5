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

// charts plots each test against the size, the connections or the pace, whichever of them was swept
// first. A latency with no sweep is plotted by percentile.
func (run *Run) charts() []chart {
	rows, links := run.index(), run.links()
	var charts []chart
	add := func(title string, columns []column) {
		if c, ok := rows.chart(title, links, columns); ok {
			charts = append(charts, c)
		}
	}
	for _, s := range sweeps(distinct(run, func(r *Result) Case { return r.Case })) {
		group, title := s.cases, s.title
		swept := []*metric{&p50, &p99, &throughput, &rate, &memory, &idleCPU}
		if c := group[0]; len(group) == 1 {
			add(title+": round trip", []column{{"p50", c, &p50}, {"p99", c, &p99}, {"p99.9", c, &p999}})
			swept = []*metric{&rate, &memory, &idleCPU}
			if c.Size >= 4096 {
				swept[0] = &throughput
			}
		}
		if group[0].Pace != group[len(group)-1].Pace {
			swept = []*metric{&cpuPerOp, &p50, &p99}
		}
		for _, m := range swept {
			var columns []column
			for _, c := range group {
				columns = append(columns, column{s.label(c), c, m})
			}
			add(title+": "+m.heading, columns)
		}
	}
	return charts
}

// A sweep is a set of cases that differ in one setting, in its order, or else a single case.
type sweep struct {
	cases []Case
	title string
	label func(Case) string
}

// axes are the settings that can be swept.
var axes = []struct {
	setting func(*Case) *int
	label   func(Case) string
}{
	{func(c *Case) *int { return &c.Size }, func(c Case) string { return units.Size(c.Size) }},
	{func(c *Case) *int { return &c.Conns }, func(c Case) string { return fmt.Sprintf("×%d", c.Conns) }},
	{func(c *Case) *int { return &c.Pace }, func(c Case) string { return fmt.Sprintf("%d/s", c.Pace) }},
}

// sweeps puts each case in one sweep, and keeps the order of the run.
func sweeps(cases []Case) (all []*sweep) {
	sweepOf := map[Case]*sweep{}
	for _, axis := range axes {
		groups := map[Case][]Case{}
		for _, c := range cases {
			if common := c; sweepOf[c] == nil {
				*axis.setting(&common) = 0
				groups[common] = append(groups[common], c)
			}
		}
		for common, group := range groups {
			if len(group) == 1 {
				continue
			}
			slices.SortFunc(group, func(a, b Case) int { return *axis.setting(&a) - *axis.setting(&b) })
			s := &sweep{group, common.String(), axis.label}
			for _, c := range group {
				sweepOf[c] = s
			}
		}
	}
	for _, c := range cases {
		if s := sweepOf[c]; s == nil {
			all = append(all, &sweep{[]Case{c}, c.String(), func(Case) string { return "" }})
		} else if s.cases[0] == c {
			all = append(all, s)
		}
	}
	return all
}

func (rows index) chart(title string, links []string, columns []column) (chart, bool) {
	c := chart{Title: Printable(title), Width: chartWidth, Height: chartHeight}
	x := func(i float64) float64 { return plotLeft + (plotRight-plotLeft)*(i+0.5)/float64(len(columns)) }
	low, high := math.Inf(1), 0.0
	for n, link := range links {
		s := series{Link: Printable(link), Colour: palette[n%len(palette)], Dashed: strings.HasPrefix(link, "net-")}
		for i, col := range columns {
			r := rows.find(col.of, link)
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
