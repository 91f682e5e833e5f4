package aiquery;

import java.util.*;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.spark.Dependency;
import org.apache.spark.NarrowDependency;
import org.apache.spark.SparkContext;
import org.apache.spark.rdd.RDD;
import org.apache.spark.rdd.RDDOperationScope;
import org.apache.spark.scheduler.Stage;
import org.apache.spark.sql.catalyst.expressions.*;
import org.apache.spark.sql.catalyst.plans.logical.*;
import org.apache.spark.sql.catalyst.rules.Rule;
import org.apache.spark.sql.catalyst.trees.TreeNode;
import org.apache.spark.sql.catalyst.trees.TreePattern;
import org.apache.spark.sql.execution.QueryExecution;
import org.apache.spark.sql.execution.SQLExecution;
import org.apache.spark.sql.types.*;
import scala.Option;
import scala.collection.JavaConverters;
import scala.collection.immutable.Seq;

/**
 * An optimizer rule that gives each of our UDFs a second argument, which says what call it is and numbers its rows.
 * The numbers are made just below the call, so they do not depend on what the query does above it. Where a call is
 * evaluated again for the same rows, as in WHERE and SELECT, they are passed up to that copy.
 *
 * It runs after Spark has looked in its cache, so it does not make two analyses of a view differ.
 * Spark's own Janino compiles this file, so it keeps to old Java: no lambdas and no generics.
 */
public class RowNumbers extends Rule {
    /** By a UDF's result id, what it asks of each row. Empty for a call that is not per row. */
    private final Map calls = new ConcurrentHashMap();
    private final Map analyses = new WeakHashMap();

    /** Returns a number that is the same for all calls of one analysis. */
    public synchronized long add(long id, String asks, Object analysis) {
        calls.put(Long.valueOf(id), asks);
        if (analysis == null) return id;
        if (!analyses.containsKey(analysis)) analyses.put(analysis, Long.valueOf(id));
        return ((Long) analyses.get(analysis)).longValue();
    }

    public TreeNode apply(TreeNode node) {
        LogicalPlan plan = (LogicalPlan) node;
        if (calls.isEmpty()) return plan;
        List children = new ArrayList();
        for (Object child : list(plan.children())) children.add(apply((TreeNode) child));
        if (!children.isEmpty()) plan = (LogicalPlan) plan.withNewChildren(seq(children));
        PythonUDF udf = ours(plan);
        return udf == null || udf.children().size() > 1 ? plan : numbered((ArrowEvalPython) plan, udf);
    }

    public boolean readsClock(long executionId) {
        QueryExecution query = SQLExecution.getQueryExecution(executionId);
        return query != null && query.analyzed().containsPattern(TreePattern.CURRENT_LIKE());
    }

    /** Those of the RDDs in which a running stage evaluates Python. */
    public List partitionCounts(SparkContext context, int stageId) {
        List counts = new ArrayList();
        Option stage = context.dagScheduler().stageIdToStage().get(Integer.valueOf(stageId));
        if (stage.isDefined()) addCounts(((Stage) stage.get()).rdd(), counts);
        return counts;
    }

    private static void addCounts(RDD rdd, List counts) {
        Option scope = rdd.scope();
        if (scope.isDefined() && ((RDDOperationScope) scope.get()).name().equals("ArrowEvalPython")) {
            counts.add(Integer.valueOf(rdd.getNumPartitions()));
        }
        for (Object parent : list(rdd.dependencies())) {
            if (parent instanceof NarrowDependency) addCounts(((Dependency) parent).rdd(), counts);
        }
    }

    private static class Input {
        LogicalPlan plan;
        Expression row;
        long firstCopy;
    }

    private LogicalPlan numbered(ArrowEvalPython node, PythonUDF udf) {
        boolean perRow = !udf.udfDeterministic();
        Input input = perRow ? fromEarlierCopy(node.child(), udf) : null;
        boolean isCopy = input != null;
        if (!isCopy) {
            input = new Input();
            input.firstCopy = udf.resultId().id();
            input.plan = node.child();
            input.row = new Literal(Long.valueOf(0), DataTypes.LongType);
        }
        if (perRow && !isCopy) {
            Alias row = new Alias(new MonotonicallyIncreasingID(), "row", NamedExpression$.MODULE$.newExprId(),
                seq(new ArrayList()), Option.empty(), seq(new ArrayList()));
            input.plan = new Project(with(node.child().output(), row), node.child());
            input.row = row.toAttribute();
        }
        Object[] fields = {
            "row", input.row, "call", Long.valueOf(udf.resultId().id()), "first_copy", Long.valueOf(input.firstCopy),
            "is_copy", Boolean.valueOf(isCopy), "is_cut", Boolean.valueOf(hasLimit(node.child()))};
        List parts = new ArrayList();
        for (Object field : fields) parts.add(field instanceof Expression ? field : Literal$.MODULE$.apply(field));
        Seq arguments = with(udf.children(), new CreateNamedStruct(seq(parts)));
        Object told = udf.withNewChildrenInternal(arguments.toIndexedSeq());
        return new Project(node.output(),
            new ArrowEvalPython(with(seq(new ArrayList()), told), node.resultAttrs(), input.plan, node.evalType()));
    }

    /** The plan with the row numbers of the same call further down, if its rows come from that one. */
    private Input fromEarlierCopy(LogicalPlan plan, PythonUDF udf) {
        PythonUDF other = ours(plan);
        if (other != null && other.children().size() > 1 && isSameCall(udf, other)) {
            Seq values = ((CreateNamedStruct) other.children().apply(1)).children();
            Input input = new Input();
            input.plan = plan;
            input.row = (Expression) values.apply(1);
            input.firstCopy = ((Long) ((Literal) values.apply(5)).value()).longValue();
            return input;
        }
        boolean keepsRows = plan instanceof Project || plan instanceof Filter || plan instanceof BaseEvalPython
            || plan instanceof Sort || plan instanceof Window || plan instanceof WindowGroupLimit || isLimit(plan)
            || plan instanceof RepartitionOperation;
        Input input = keepsRows ? fromEarlierCopy((LogicalPlan) plan.children().head(), udf) : null;
        if (input == null) return null;
        if (plan instanceof Project && !plan.outputSet().contains((NamedExpression) input.row)) {
            input.plan = new Project(with(((Project) plan).projectList(), input.row), input.plan);
        } else {
            input.plan = (LogicalPlan) plan.withNewChildren(with(seq(new ArrayList()), input.plan));
        }
        return input;
    }

    private boolean isSameCall(PythonUDF one, PythonUDF other) {
        return one.resultId().equals(other.resultId()) || (asks(one).equals(asks(other))
            && ((Expression) one.children().head()).semanticEquals((Expression) other.children().head()));
    }

    /** Spark gives each iterator UDF a node of its own. */
    private PythonUDF ours(LogicalPlan plan) {
        if (!(plan instanceof ArrowEvalPython)) return null;
        PythonUDF udf = (PythonUDF) ((ArrowEvalPython) plan).udfs().head();
        return asks(udf) == null ? null : udf;
    }

    private Object asks(PythonUDF udf) { return calls.get(Long.valueOf(udf.resultId().id())); }

    private static boolean isLimit(Object plan) {
        return plan instanceof LocalLimit || plan instanceof GlobalLimit || plan instanceof Offset;
    }

    private static boolean hasLimit(LogicalPlan plan) {
        for (Object child : list(plan.children())) if (hasLimit((LogicalPlan) child)) return true;
        return isLimit(plan);
    }

    private static List list(Seq items) { return JavaConverters.seqAsJavaList((scala.collection.Seq) items); }

    private static Seq seq(List items) { return JavaConverters.asScalaBuffer(items).toList(); }

    private static Seq with(Seq items, Object last) {
        List all = new ArrayList(list(items));
        all.add(last);
        return seq(all);
    }
}
