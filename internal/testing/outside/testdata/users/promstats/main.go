// This program uses the promstats module as its documentation says.
package main

import (
	"fmt"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/ringlane/ringlane/transport/promstats"
)

func main() {
	prometheus.MustRegister(promstats.NewCollector())
	families, err := prometheus.DefaultGatherer.Gather()
	if err != nil {
		panic(err)
	}
	for _, family := range families {
		if family.GetName() == "ringlane_connections_open" {
			fmt.Println(len(family.GetMetric()), "links")
		}
	}
}

// Output: 3 links
